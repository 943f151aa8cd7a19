"""What is kept between runs, keyed by what determines its value. Workers write only their copies of weights."""
