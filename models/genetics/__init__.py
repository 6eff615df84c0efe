"""Choosing SNPs on training people, and turning them into the ``snp`` modality."""
