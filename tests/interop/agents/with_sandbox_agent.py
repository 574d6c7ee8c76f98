"""The Agents SDK's sandbox agent, with its default tools, in a temporary folder."""

import sys

from agents import Runner, set_tracing_disabled
from agents.run import RunConfig
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient

set_tracing_disabled(True)
agent = SandboxAgent(name="Helper", model="policy", base_instructions="Work in the folder, and answer briefly.")
config = RunConfig(sandbox=SandboxRunConfig(client=UnixLocalSandboxClient()))
print(Runner.run_sync(agent, sys.argv[1], run_config=config, max_turns=4).final_output)
