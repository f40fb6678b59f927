"""What any value is made of: one table of types, and one walk, for the encoder, the search and the digests."""
