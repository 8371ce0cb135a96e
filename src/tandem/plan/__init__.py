"""`tandem plan`: the production loop, buffer and fleet on a virtual clock, against modelled servers and trainer."""
