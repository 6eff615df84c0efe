"""Nipype workflows: one person's images to measures, and a training set to feature matrices."""

import os

# Nipype and Pydra report their use to a server unless told not to before they are imported.
# These machines hold patient data, so this is the one thing that importing brainbraid changes.
os.environ["NO_ET"] = "1"
os.environ["NIPYPE_NO_ET"] = "1"
