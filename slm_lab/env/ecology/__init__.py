"""The ecology: creatures inherit a reward network, and learn a policy from it within their lives."""
