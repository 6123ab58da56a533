states:
  - {name: raised, initial: true, on_exit: note_exit}
  - name: checked
    on_enter: note_entry
    timeout: {after: 1h30m, event: lapse}
  - name: paid
  - name: dropped
transitions:
  - source: raised
    target: checked
    event: check
    guard: user_role == 'buyer'
    action: log_state_change, note_event, send_notification
  - {source: raised, target: raised, event: amend, action: add}
  - {source: checked, target: paid, event: pay, guard: "amount <= 99.99 and funded()"}
  - {source: [raised, checked], target: dropped, event: drop, guard: "user_id == owner"}
  - {source: checked, target: dropped, event: lapse}
