"""Translating a trtexec command line into tacticopt's, with an account of every flag."""
