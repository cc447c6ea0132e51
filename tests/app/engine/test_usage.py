from collections import Counter

from fabula import aio
from support import stories


async def test_usage_by_role_matches_the_provider_requests(provider):
    report = await aio.show((await stories.run()).episode)
    request_counts = Counter(request.role for request in provider.requests)
    assert {role: totals.usage.calls for role, totals in report.usage_by_role.items()} == request_counts
    assert report.usage_by_role["narrator"].usage.input_tokens == 100 * request_counts["narrator"]
