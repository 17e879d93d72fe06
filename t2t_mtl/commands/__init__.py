"""One public function for each command. They assemble the other packages and hold no algorithm."""
