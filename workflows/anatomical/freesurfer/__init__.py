"""FreeSurfer: reading what recon-all measured, and running it for those who lack it."""
