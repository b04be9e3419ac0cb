"""What all the runs of one worker share."""

import os
import socket
import uuid
from collections.abc import Sequence

from errands.batching import Batcher
from errands.config.file import Config
from errands.providers.messages_client import MessagesClient
from errands.store.budgets import get_spend_today
from errands.store.database import retry_while_unavailable
from errands.store.leases import check_runs_held
from errands.store.pauses import check_operator_pauses
from errands.store.trail_writer import TrailWriter
from errands.worker.budget import DailyBudget
from errands.worker.slots import SlotTable
from errands.worker.tool_registry import ToolRegistry
from errands.worker.versions import VersionCache


class WorkerContext:
    def __init__(
        self,
        config: Config,
        agents: Sequence[str],
        slot_count: int,
        writer: TrailWriter,
        messages_client: MessagesClient,
        tool_registry: ToolRegistry,
    ) -> None:
        self.worker_id = f"{socket.gethostname()}:{os.getpid()}:{uuid.uuid4().hex[:6]}"
        self.config, self.agents, self.writer = config, agents, writer
        self.messages_client, self.tool_registry = messages_client, tool_registry
        self.database = database = writer.database
        self.slots = SlotTable(agents, slot_count)
        self.versions = VersionCache(database)
        self.budgets = {
            agent: DailyBudget(database, agent, budget_usd)
            for agent in agents
            if (budget_usd := config.agents[agent].daily_budget_usd)
        }
        self.get_spend_today: Batcher[str, float] = Batcher(
            lambda agents: retry_while_unavailable(get_spend_today, database, agents)
        )
        self.is_agent_paused: Batcher[str, bool] = Batcher(
            lambda agents: retry_while_unavailable(check_operator_pauses, database, agents)
        )
        self.is_run_held: Batcher[str, bool] = Batcher(
            lambda ids: retry_while_unavailable(check_runs_held, database, self.worker_id, ids)
        )
