"""What a person sees: the plan, its summary, and the reasons for a refusal."""
