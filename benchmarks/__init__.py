"""Times our ops beside the floor and their peers. See docs/performance.md."""
