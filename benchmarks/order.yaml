states: [{name: open, initial: true}, shipped]
transitions:
  - {source: open, target: shipped, event: ship, guard: "user_role == 'manager' and error_count < 5"}
