"""The methods: how an image scores each pair."""
