"""An agent for whole runs of the tiny model, with a retry, a sub-agent in parallel, a stop string and a summary."""

AGENT = """
from concurrent.futures import ThreadPoolExecutor
from openai import OpenAI

def run(base_url, api_key, prompt):
    def ask(*texts, **options):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        return client.chat.completions.create(model="any", messages=messages, **options).choices[-1].message.content

    client = OpenAI(base_url=base_url, api_key=api_key)
    first = ask(prompt, n=2, temperature=0.1)
    with ThreadPoolExecutor() as threads:
        helper = threads.submit(ask, "c", stop=["b", "12"])
        second = ask(prompt, first, "b")
    assert "b" not in helper.result()
    return ask(f"1{second}") + first
"""


def use_an_agent(project):
    (project.folder / "agent.py").write_text(AGENT)
    project.configure(agent="agent.py:run")
