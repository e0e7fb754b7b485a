"""One module for each public function, and the parts that they share."""
