"""Folders of pictures: decoding, preprocessing and labels."""
