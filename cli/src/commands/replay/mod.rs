//! `verbus replay`.

mod player;
mod source;
mod timeline;

use std::path::PathBuf;
use std::time::Duration;

use verbus_feeds::{Counts, Error};

use self::player::Player;
use self::source::Source;
use self::timeline::Timeline;
use crate::flags::{Common, positive, seconds};
use crate::notice::{Progress, notice};
use crate::publishing::Audience;
use crate::relay::Relay;
use crate::session::Session;
use crate::status::{Done, Failure, Outcome, Result};
use crate::stop;

/// Publish an ITCH file, a packet capture or a recording, by symbol and at its own pace
#[derive(clap::Args)]
#[command(after_help = "Examples:
  verbus replay shm://feed day.itch.gz --speed max --wait-for 1
  verbus replay 'rdma+mc://239.1.1.1:7000?iface=ib0' deep.pcap --speed 10 --max-idle 1")]
pub struct Args {
    /// Where to listen, such as shm://NAME or rdma://HOST:PORT
    address: String,

    /// ITCH 5.0, pcap, pcapng or a recording, gzipped or not; - for stdin
    #[arg(default_value = "-")]
    file: PathBuf,

    /// A multiple of the recorded pace, or `max` for no pace
    #[arg(long, value_name = "X|max", default_value = "1", value_parser = speed)]
    speed: f64,

    /// Never pause for longer than this
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    max_idle: Option<Duration>,

    /// Play the file this many times; 0 for until stopped
    #[arg(long = "loop", value_name = "N", default_value_t = 1)]
    passes: u64,

    #[command(flatten)]
    audience: Audience,

    #[command(flatten)]
    common: Common,
}

fn speed(text: &str) -> Result<f64, &'static str> {
    match text.eq_ignore_ascii_case("max") {
        true => Ok(f64::INFINITY),
        false => positive(text).or(Err("it takes `max`, or a number above 0 such as 0.5 or 10")),
    }
}

pub fn run(args: Args) -> Outcome {
    let source = Source::open(&args.file)?;
    if args.passes != 1 && source.len().is_none() {
        return Err(Failure::usage(format!(
            "--loop needs a file, since {} can be read only once",
            source.name
        )));
    }
    let session = Session::open(&args.common, &args.audience.apply(&args.address))?;
    let relay = Relay::open(&session)?;
    let progress = Progress::new(
        source
            .len()
            .filter(|_| args.passes > 0)
            .map(|len| len.saturating_mul(args.passes)),
    );
    let timeline = args
        .speed
        .is_finite()
        .then(|| Timeline::new(args.speed, args.max_idle));
    let mut player = Player::new(relay, &source, progress, args.audience.wait_for, timeline);

    let mut counts = Counts::default();
    let played = play(&mut player, &source, args.passes, &mut counts);
    let time = player
        .started
        .map_or(Duration::ZERO, |started| started.elapsed());
    let ended = player.relay.end(played.clone().map(drop));
    if player.started.is_some() {
        notice!(
            "replayed {}{}",
            player.relay.summary(time, &counts),
            player.lateness()
        );
    }
    match (played, ended) {
        (Ok(Some(truncation)), ended) => {
            if let Err(Failure::Failed(also)) = ended {
                notice!("error: {also}");
            }
            Err(truncation)
        }
        (Err(Failure::Stopped), _) if args.passes == 0 => Ok(Done::with_lost(player.relay.lost)),
        (_, ended) => ended.map(|()| Done::with_lost(player.relay.lost)),
    }
}

/// Returns the complaint about a file that breaks off. Subscribers have all that it holds, so its
/// stream still ends.
fn play(
    player: &mut Player<'_>,
    source: &Source,
    passes: u64,
    counts: &mut Counts,
) -> Result<Option<Failure>> {
    let mut outcome = Ok(());
    for pass in 1.. {
        outcome = verbus_feeds::read(source.pass(player.relay.session)?, player, counts);
        if outcome.is_err() || pass == passes || player.relay.sent.messages == 0 {
            break;
        }
        player.timeline.iter_mut().for_each(Timeline::splice);
    }
    stop::check()?;
    let truncation = match &outcome {
        Ok(()) => None,
        Err(error @ Error::Broken { .. }) => Some(player.relay.explain(&source.name, error)),
        Err(error) => return Err(player.relay.explain(&source.name, error)),
    };
    // Those who wait for a file with no messages still get its end.
    if truncation.is_none() {
        player
            .start()
            .map_err(|stop| player.relay.explain(&source.name, &stop.into()))?;
    }
    Ok(truncation)
}
