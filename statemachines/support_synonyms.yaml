# Each canonical term, with the variants that are replaced by it.
parcel: [package, pkg, shipment]
log in: [login, sign in, signin, log on]
password: [pwd, passcode]
return label: [RMA]
