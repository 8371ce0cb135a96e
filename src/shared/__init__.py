"""What every Tandem process needs: config, wire messages, the run folder, logging and teardown."""
