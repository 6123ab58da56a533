# Used when neither the classifier nor the model is confident. The first label with a match wins.
cancel_order: [cancel, cancellation]
return_item: [return, refund, exchange, send back, money back]
account_access: [password, log in, locked out, verification code]
billing: [invoice, charged, billed, receipt, payment]
track_order: [tracking, parcel, courier, delivery, where is my order]
