"""A quicker stand-in for CLIP ViT-L/14 on a CPU, with its check against float32."""
