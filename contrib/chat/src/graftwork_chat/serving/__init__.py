"""Chat completions over HTTP. Only `graftwork serve` imports this folder."""
