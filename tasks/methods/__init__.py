"""The methods: how an image scores each pair. Products with concept vectors are in float64, and so never in TF32."""
