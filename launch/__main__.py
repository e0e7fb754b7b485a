"""`python -m launch` lists the commands."""

print(
    """plateau_jax commands. Run one as `python -m launch.NAME`, or with --help for its flags.

  branch_test  Tests arms against controls from one plateau checkpoint: --arm=reuse_words
  search       Races many arms, and tests the winner: --arm=muon --arm=rate:factor=2/4/8
  train        Trains seeds side by side and keeps checkpoints: --task=mqar --seeds=1,2,3
  diagnose     Says if a run is on the plateau, which half is slow and what to try: runs/mqar
  heads        Scores the attention heads of Hugging Face models: openai-community/gpt2
  judge        Gives the verdict for curves logged by any training loop: curves.csv
  reproduce    Runs the post's studies, and decides each of its claims: --study=noise
  report       Redraws a run's report, or pools many runs into one: runs/screen/test_*
  list         Lists every verdict under a folder: runs
  check        Checks your own task, model and levers before a long run: --experiment=FILE"""
)
