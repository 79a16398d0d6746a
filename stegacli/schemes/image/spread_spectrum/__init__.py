"""--survive crop: spread spectrum that survives crops, captions and screenshots."""
