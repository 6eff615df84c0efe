"""Choosing SNPs on training people, and turning them into the ``snp`` modality."""

SNP = "snp"
"""The name of the modality."""
