"""One decoder for every model family, its tokenizer, and Hugging Face checkpoint loading and saving."""
