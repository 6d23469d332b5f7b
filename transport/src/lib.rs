//! Internal to verbus; not a stable interface.
