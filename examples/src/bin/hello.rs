//! Sends one message and prints it. The address alone picks the fabric: try `tcp://127.0.0.1:0`.
use std::time::Duration;
use verbus::{Context, Item};

fn main() -> verbus::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("shm://hello".into());
    let node = Context::new()?.node(&address)?;
    let mut quotes = node.publisher("quotes.ACME")?;
    let mut feed = node.subscriber("quotes.*")?;
    quotes.wait_for_subscribers(1, Duration::from_secs(5))?;
    quotes.send(b"101.25")?;
    let print = |item: Item| match item {
        Item::Message(m) => println!("{} {}", m.topic(), m.bytes().escape_ascii()),
        other => eprintln!("{other:?}"),
    };
    while feed.poll(1, print) == 0 && feed.wait(Duration::from_secs(5)) {}
    Ok(())
}
