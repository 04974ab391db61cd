"""Language models: training, generation, and scoring on text and on zero-shot tasks."""
