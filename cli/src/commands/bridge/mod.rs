//! `verbus bridge`.

mod exchange;
mod mirror;

use std::time::Duration;

use verbus::{Item, Relay, SendError, Subscriber};

use crate::feed_publisher::source_failure;
use crate::flags::{Common, check_patterns};
use crate::notice::{Progress, notice};
use crate::publishing::SubscriberFlags;
use crate::receiving::{Sink, Subscription, Until};
use crate::session::Session;
use crate::status::{Done, Failure, Outcome, Result};
use crate::{address, stop};

/// Republish one address, or a live MoldUDP64 feed, on another: with its streams, positions and gaps
#[derive(clap::Args)]
#[command(after_help = "Options of moldudp64://GROUP:PORT:
  iface=NAME_OR_IP              Where to join the group
  b=GROUP:PORT, b_iface=NAME    The B line
  rerequest=HOST:PORT[,...]     Re-request servers
  patience=20ms                 How long to wait for what is missing
  session=NAME, sequence=N      The session to take, and its first message wanted
  symbols=FILE                  The day's ITCH directory, for a late start
  restarts=N                    How often the session has restarted, for a late mirror

Bridges from one exchange feed are mirrors if TO has the same ?mirror=NAME.

Examples:
  verbus bridge 'rdma+mc://239.1.1.1:7000?iface=ib0' shm://feed --slow drop
  verbus bridge 'moldudp64://239.2.2.1:26477?iface=eth0&b=239.2.2.2:26477' rdma://10.1.0.7:7000")]
pub struct Args {
    /// Where to subscribe: any address, or moldudp64://GROUP:PORT?iface=NAME
    from: String,

    /// Where to publish, such as shm://NAME
    to: String,

    /// The topics to pass on. Quote them
    #[arg(default_value = ">", value_name = "PATTERN")]
    patterns: Vec<String>,

    /// Stop when every publisher is done, or the exchange ends its session
    #[arg(long)]
    until_end: bool,

    #[command(flatten)]
    subscribers: SubscriberFlags,

    #[command(flatten)]
    common: Common,
}

pub fn run(args: Args) -> Outcome {
    let pattern = check_patterns(&args.patterns)?;
    if verbus_feeds::live::Address::parse(args.to.trim()).is_some() {
        return Err(Failure::usage(format!(
            "{}: an exchange's feed can only be FROM, the first address",
            args.to
        )));
    }
    let feed = verbus_feeds::live::Address::parse(args.from.trim()).transpose();
    let feed = feed.map_err(|cause| source_failure(&args.from, &cause))?;
    let to = args.subscribers.open(&args.common, &args.to)?;
    let is_relay = feed.is_none() || to.node.mirror().is_some();
    if to.unconfirmed.is_some() && is_relay && !args.patterns.iter().any(|it| it == ">") {
        return Err(Failure::usage(
            "an archive cannot confirm a stream of which it gets only some topics; leave out the patterns, or --archive",
        ));
    }
    match feed {
        Some(feed) => exchange::run(&args, feed, pattern, &to),
        None => republish(&args, &to),
    }
}

fn republish(args: &Args, to: &Session) -> Outcome {
    let from = Session::open(&args.common, &args.from)?;
    if from.node.address() == to.node.address() && !to.node.address().ends_with(":0") {
        return Err(Failure::usage(format!(
            "{}: FROM and TO are the same, so there is nothing to bridge",
            to.node.address()
        )));
    }
    // Its subscribers must not finish while it still waits for more publishers, or for them to confirm.
    let gathers = from.is_fan_in || address::members(&args.from).count() > 1;
    let relay = match args.until_end && (gathers || to.unconfirmed.is_some()) {
        true => to.node.finite_relay()?,
        false => to.node.relay()?,
    };
    let mut bridge = Bridge {
        relay,
        to,
        len_max: 0,
    };
    to.announce(verbus::Role::Publisher);
    let mut subscription = Subscription::new(
        &from,
        Until {
            count: None,
            until_end: args.until_end,
        },
    );
    // Subscribing only now passes the wait on to a publisher that has a `--wait-for` of its own.
    let outcome = to
        .wait_for_subscribers(&bridge.relay, args.subscribers.wait_for)
        .and_then(|()| {
            let mut subscriber = from.node.subscriber_of(&args.patterns)?;
            subscription.run(&mut subscriber, &mut bridge, Progress::new(None))
        })
        .and_then(|_| to.await_confirmations(Some(&mut bridge.relay)));
    let ended = to.end_stream(outcome.and_then(|()| stop::check()));
    let outcome = conclude(args, ended, subscription.lost);
    notice!("bridged {}", subscription.summary());
    outcome
}

/// Ctrl-C is a failure only if the end was awaited.
fn conclude(args: &Args, ended: Result<()>, lost: u64) -> Outcome {
    match ended {
        Err(Failure::Stopped) if !args.until_end => Ok(()),
        outcome => outcome,
    }
    .map(|()| Done::with_lost(lost))
}

struct Bridge<'a> {
    relay: Relay,
    to: &'a Session,
    /// The longest message so far, which stands for the next one's unknown length.
    len_max: usize,
}

impl Bridge<'_> {
    /// Forwards one item at a time, so as to stop when too much is unconfirmed.
    fn poll_confirmed(
        &mut self,
        subscriber: &mut Subscriber,
        limit: usize,
        observe: &mut impl FnMut(&Item<'_>),
    ) -> Result<usize> {
        for count in 0..limit {
            self.to.await_window(Some(&mut self.relay), self.len_max)?;
            let mut note = |item: Item<'_>| {
                if let Item::Message(message) = &item {
                    self.to.note_sent(message.position(), message.bytes());
                    self.len_max = self.len_max.max(message.bytes().len());
                }
                observe(&item);
            };
            let mut forward = |relay: &mut Relay| relay.forward(subscriber, 1, &mut note);
            if forward(&mut self.relay).or_else(|_| self.to.persist(&mut self.relay, forward))? == 0
            {
                return Ok(count);
            }
        }
        Ok(limit)
    }
}

impl Sink for Bridge<'_> {
    #[inline]
    fn poll(
        &mut self,
        subscriber: &mut Subscriber,
        limit: usize,
        observe: &mut impl FnMut(&Item<'_>),
    ) -> Result<usize> {
        if self.to.unconfirmed.is_some() {
            return self.poll_confirmed(subscriber, limit, observe);
        }
        (self.to).persist(&mut self.relay, |relay| {
            relay.forward(subscriber, limit, |item| observe(&item))
        })
    }

    fn flush(&mut self) -> Result<()> {
        (self.to).persist(&mut self.relay, |relay| match relay.flush() {
            // Waiting for room here, without reading, could hold up a loop of bridges for good.
            Err(SendError::BackPressured) => Ok(()),
            outcome => outcome,
        })?;
        self.to.poll_events()
    }

    fn pause(&self, from: &Session, subscriber: &Subscriber, timeout: Duration) {
        from.pause(&[subscriber, &self.relay, &self.to.node], timeout);
    }
}
