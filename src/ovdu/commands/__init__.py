"""A file for each public function, and the steps that they share."""
