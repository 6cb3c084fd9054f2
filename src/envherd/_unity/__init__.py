"""Unity ML-Agents players in workers: their caller side, their worker side, and the trainer's seam."""
