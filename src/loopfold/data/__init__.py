"""Reading users' files, tokenizers and the token store."""
