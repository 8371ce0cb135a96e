"""What happens when: producing groups, evaluating, and replacing a trainer that died."""
