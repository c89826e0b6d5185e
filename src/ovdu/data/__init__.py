"""Reading any data source into one catalogue, decoding its pictures, and drawing the train/test split."""
