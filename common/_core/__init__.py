"""The guarantees, behind `accelerator.Accelerator`. This folder stands alone, and can be copied under another name."""
