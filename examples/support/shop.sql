CREATE TABLE orders (
  id TEXT PRIMARY KEY,
  item TEXT NOT NULL,
  total_cents INTEGER NOT NULL,
  status TEXT NOT NULL,
  delivered_on TEXT
);

CREATE TABLE refunds (
  idempotency_key TEXT PRIMARY KEY,
  order_id TEXT NOT NULL REFERENCES orders,
  cents INTEGER NOT NULL
);

INSERT INTO orders VALUES
  ('A-1001', 'Glass teapot', 3400, 'delivered', date('now', '-3 days')),
  ('A-1002', 'Desk lamp', 5900, 'delivered', date('now', '-90 days')),
  ('A-1003', 'Wool blanket', 8200, 'shipped', NULL);
