"""What a job needs and costs, before anything is rented."""
