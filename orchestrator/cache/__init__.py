"""What is kept between runs, keyed by what determines its value. Only the driver writes here."""
