"""One whole step: where it runs, how it is fed, recorded, replayed and checked."""
