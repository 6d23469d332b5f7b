//! `verbus bridge`.

mod exchange;

use std::time::Duration;

use verbus::{Gap, Message, Pattern, Subscriber};

use crate::flags::Common;
use crate::notice::{Progress, notice};
use crate::publishing::Audience;
use crate::receiving::{Sink, Subscription, Until};
use crate::relay::{Relay, source_failure};
use crate::session::Session;
use crate::status::{Done, Failure, Outcome, Result};
use crate::stop;

/// Republish one address, or a live MoldUDP64 feed, on another: topics, order and gaps included
#[derive(clap::Args)]
#[command(after_help = "Options of moldudp64://GROUP:PORT:
  iface=NAME_OR_IP              Where to join the group
  b=GROUP:PORT, b_iface=NAME    The B line
  rerequest=HOST:PORT[,...]     Re-request servers
  patience=20ms                 How long to wait for what is missing
  session=NAME, sequence=N      The session to take, and its first message wanted

Examples:
  verbus bridge 'rdma+mc://239.1.1.1:7000?iface=ib0' shm://feed --slow drop
  verbus bridge 'moldudp64://239.2.2.1:26477?iface=eth0&b=239.2.2.2:26477' rdma://10.1.0.7:7000")]
pub struct Args {
    /// Where to subscribe: any address, or moldudp64://GROUP:PORT?iface=NAME
    from: String,

    /// Where to publish, such as shm://NAME
    to: String,

    /// The topics to pass on. Quote it
    #[arg(default_value = ">")]
    pattern: String,

    /// Stop, and end the stream, when the publisher or the exchange ends its own
    #[arg(long)]
    until_end: bool,

    #[command(flatten)]
    audience: Audience,

    #[command(flatten)]
    common: Common,
}

pub fn run(args: Args) -> Outcome {
    let pattern = Pattern::new(&args.pattern)?;
    if verbus_feeds::live::Address::parse(args.to.trim()).is_some() {
        return Err(Failure::usage(format!(
            "{}: an exchange's feed can only be FROM, the first address",
            args.to
        )));
    }
    let feed = verbus_feeds::live::Address::parse(args.from.trim()).transpose();
    let feed = feed.map_err(|cause| source_failure(&args.from, &cause))?;
    let to = Session::open(&args.common, &args.audience.apply(&args.to))?;
    match feed {
        Some(feed) => exchange::run(&args, feed, pattern, &to),
        None => republish(&args, &to),
    }
}

fn republish(args: &Args, to: &Session) -> Outcome {
    let from = Session::open(&args.common, &args.from)?;
    if from.node.address() == to.node.address() {
        return Err(Failure::usage(format!(
            "{}: FROM and TO are the same, so each message would go round for ever",
            to.node.address()
        )));
    }
    let mut relay = Relay::open(to)?;
    let mut subscription = Subscription::new(
        &from,
        Until {
            count: None,
            until_end: args.until_end,
        },
    );
    // Subscribing only now passes the wait on to a publisher that has a `--wait-for` of its own.
    let outcome = relay
        .wait_for_subscribers(args.audience.wait_for)
        .and_then(|()| {
            let mut subscriber = from.node.subscriber(&args.pattern)?;
            subscription.run(&mut subscriber, &mut relay, Progress::new(None))
        });
    let outcome = conclude(args, &mut relay, outcome.map(drop));
    notice!("bridged {}", subscription.summary());
    outcome
}

/// Ends the stream only if the source's has ended. Ctrl-C is a failure only if that was awaited.
fn conclude(args: &Args, relay: &mut Relay<'_>, bridging: Result<()>) -> Outcome {
    match relay.end(bridging.and_then(|()| stop::check())) {
        Err(Failure::Stopped) if !args.until_end => Ok(()),
        outcome => outcome,
    }
    .map(|()| Done::with_lost(relay.lost))
}

impl Sink for Relay<'_> {
    #[inline]
    fn message(&mut self, message: Message<'_>) -> Result<()> {
        let topic = self.id_of(message.topic(), message.schema_id())?;
        self.send(topic, message.bytes())
    }

    fn gap(&mut self, gap: Gap) -> Result<()> {
        self.send_gap(gap.count)
    }

    fn flush(&mut self) -> Result<()> {
        Relay::flush(self)
    }

    fn pause(&self, from: &Session, subscriber: &Subscriber, timeout: Duration) {
        from.pause(&[subscriber, &self.session.node], timeout);
    }
}
