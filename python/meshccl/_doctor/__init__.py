"""`meshccl doctor`. `findings` and `install` must work without torch and without the binding."""
