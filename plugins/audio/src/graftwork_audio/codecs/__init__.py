"""From sound to codes and back. The interface is in `codecs.base`."""
