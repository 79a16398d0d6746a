"""StegaNeRV as published: the original NeRV, a U-Net decoder, a gradient mask and attention."""
