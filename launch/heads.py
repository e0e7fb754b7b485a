"""Scores each attention head of Hugging Face models, as a previous-token and an induction head.

python -m launch.heads openai-community/gpt2
python -m launch.heads my_trainer_output/
python -m launch.heads EleutherAI/pythia-70m@step512 EleutherAI/pythia-70m@step2000
"""

from launch import _command

OUT = _command.text("out", None, "Where to write. Default: a folder under runs/.")


def main(*models: str) -> None:
    import plateau_jax as pj

    print(pj.heads(models, out=OUT.value))


if __name__ == "__main__":
    _command.run(main, takes_arguments=True)
