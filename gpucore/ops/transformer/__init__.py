"""The ops of encoders and decoders."""
