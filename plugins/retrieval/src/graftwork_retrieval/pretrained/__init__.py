"""Reading a pretrained model's files, and turning texts into its tokens."""
