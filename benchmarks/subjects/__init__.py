"""One module for each thing that is measured. A `Subject` has a method for each workload that it can run."""
