"""Convolution and normalisation for any DLPack tensor."""
