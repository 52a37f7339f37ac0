# Paired system, user, assistant and think markers; 32,000 entries.
preset: chat-roles
