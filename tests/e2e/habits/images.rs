//! Pictures in a prompt.

use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine};
use cavvy::v1::{AttachRequest, Image, RunRequest, SendTurnRequest};
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Runtime, Tty, User, World, assert_mentions, events};
use cavvy_tests::model::{Item, Reply, Wire};
use image::{DynamicImage, ImageEncoder, ImageFormat, RgbImage};
use serde_json::{Value, json};

use super::world;
use crate::fleet::small;
use crate::translation;

fn encoded(picture: RgbImage, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    picture.write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// A picture that its width tells from the others, even if a runtime encodes it anew.
fn plain(width: u32, format: ImageFormat) -> Vec<u8> {
    encoded(RgbImage::from_pixel(width, 8, [200, 0, 0].into()), format)
}

/// A PNG file that has three bytes for each pixel.
fn noise(width: u32, height: u32) -> Vec<u8> {
    let mut pixels = vec![0; (width * height * 3) as usize];
    fastrand::Rng::with_seed(1).fill(&mut pixels);
    encoded(RgbImage::from_raw(width, height, pixels).unwrap(), ImageFormat::Png)
}

/// The pictures in the model's last request. Each is of the type that the request says.
fn received(world: &World) -> Vec<(Vec<u8>, DynamicImage)> {
    let body = world.model.last_request().body;
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let messages = [items(&body["messages"]), items(&body["input"])].concat();
    let picture = |part: Value| {
        let (kind, data) = match part["type"].as_str()? {
            "image" => (part["source"]["media_type"].as_str()?, part["source"]["data"].as_str()?),
            "image_url" | "input_image" => {
                let url = part["image_url"].get("url").unwrap_or(&part["image_url"]).as_str()?;
                url.strip_prefix("data:")?.split_once(";base64,")?
            }
            _ => return None,
        };
        let (format, file) = (ImageFormat::from_mime_type(kind), BASE64_STANDARD.decode(data));
        let file = file.unwrap();
        let picture = image::load_from_memory_with_format(&file, format.unwrap()).unwrap();
        Some((file, picture))
    };
    messages.iter().flat_map(|message| items(&message["content"])).filter_map(picture).collect()
}

fn widths(world: &World) -> Vec<u32> {
    received(world).iter().map(|(_, picture)| picture.width()).collect()
}

cases!(pictures_reach_the_model_and_stay_after_a_resume:
    codex_on_responses(Runtime::Codex, Wire::Responses),
    codex_on_chat(Runtime::Codex, Wire::Chat),
    codex_on_messages(Runtime::Codex, Wire::Messages),
    claude_on_responses(Runtime::Claude, Wire::Responses),
    claude_on_chat(Runtime::Claude, Wire::Chat),
    claude_on_messages(Runtime::Claude, Wire::Messages),
    opencode_on_responses(Runtime::Opencode, Wire::Responses),
    opencode_on_chat(Runtime::Opencode, Wire::Chat),
    opencode_on_messages(Runtime::Opencode, Wire::Messages),
    builtin_on_responses(Runtime::Builtin, Wire::Responses),
    builtin_on_chat(Runtime::Builtin, Wire::Chat),
    builtin_on_messages(Runtime::Builtin, Wire::Messages),
);
fn pictures_reach_the_model_and_stay_after_a_resume(runtime: Runtime, wire: Wire) {
    let world = translation::world(runtime);
    world.write("../one.png", noise(900, 900));
    world.write("../misnamed.png", plain(12, ImageFormat::Jpeg));
    world.write("../three", plain(13, ImageFormat::WebP));
    world.model.respond(|_| Reply::text("Red."));
    let run = world.run_model(runtime, translation::model(wire), "What is this?");
    let turn = run.args(["--image", "../one.png", "-i", "../misnamed.png"]).turn().succeeded();
    assert_eq!(world.model.last_request().wire(), Some(wire));
    assert!(world.model.last_request().mentions("What is this?"));
    assert_eq!(widths(&world), [900, 12]);
    assert_eq!(turn.all("user")[0]["images"], json!(["../one.png", "../misnamed.png"]));

    world.resume(turn.session(), "And this?").option("--image", "../three").turn().succeeded();
    assert_eq!(widths(&world), [900, 12, 13]);
    assert!(world.model.refusals().is_empty());
}

#[test]
fn large_pictures_are_scaled_to_fit_and_small_ones_stay_as_they_are() {
    let world = world();
    let small = plain(14, ImageFormat::Gif);
    // This is a photo that was taken upright, whose Exif data says to turn it by 90 degrees.
    let (mut photo, exif) =
        (Vec::new(), b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0");
    let mut encoder = image::codecs::jpeg::JpegEncoder::new(&mut photo);
    encoder.set_exif_metadata(exif.to_vec()).unwrap();
    RgbImage::new(4000, 40).write_with_encoder(encoder).unwrap();
    let files = [noise(1250, 1250), small.clone(), photo, plain(9000, ImageFormat::Png)];
    assert!(files[0].len() > 4 << 20);
    let mut run = world.cavvy(["run", "Look."]);
    for (file, name) in files.iter().zip(["a", "b", "c", "d"]) {
        run = run.option("--image", world.write(name, file));
    }
    world.model.script([Reply::text("Seen.")]);
    run.turn().succeeded();
    let received = received(&world);
    let sizes: Vec<_> = received.iter().map(|(_, it)| (it.width(), it.height())).collect();
    assert_eq!(sizes, [(1250, 1250), (14, 8), (20, 2000), (2000, 2)]);
    assert_eq!(received[1].0, small);
}

#[test]
fn what_is_no_picture_is_refused_before_the_start() {
    let world = world();
    let (png, large) = (plain(8, ImageFormat::Png), plain(3000, ImageFormat::Png));
    for (name, file, cause) in [
        ("text.png", &b"This is not a picture at all."[..], "convert it"),
        ("sound.webp", b"RIFF\0\0\0\0WAVEfmt \0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0", "convert it"),
        ("empty.png", b"", "convert it"),
        ("head.png", &png[..14], "damaged"),
        ("cut.png", &large[..50], "cannot be decoded"),
    ] {
        world.write(name, file);
        for command in ["run", "chat"] {
            let refusal =
                world.cavvy([command, "Look.", "--image", name]).refused("INVALID_REQUEST");
            refusal.mentions(&[name, cause]);
        }
    }
    world.cavvy(["run", "Look.", "-i", "absent"]).refused("INVALID_REQUEST").mentions(&["absent"]);

    // The daemon scales nothing.
    let image = |data: &[u8]| Image { data: data.into(), name: String::new() };
    let request = |images| RunRequest { images, ..world.run_request(Runtime::Builtin, "Look.") };
    let padded = |size| image(&[&png[..], &vec![0; size - png.len()]].concat());
    for (images, cause) in [
        (vec![image(&png), image(b"This is not a picture at all.")], "picture 2"),
        (vec![image(&png); 21], "20 pictures"),
        (vec![image(&plain(8001, ImageFormat::Png))], "8000 pixels"),
        (vec![padded((3 << 20) + 1)], "3 MiB"),
    ] {
        let status = block_on(world.grpc().run(request(images))).unwrap_err();
        assert_mentions(status.message(), &[cause]);
    }
    assert!(world.cavvy(["ls", "--json"]).output().exited(0).json().is_empty());
    world.model.respond(|_| Reply::text("Seen."));
    let widest = image(&plain(8000, ImageFormat::Png));
    for images in [vec![image(&png); 20], vec![widest], vec![padded(3 << 20)]] {
        let count = images.len();
        events(world.grpc().run(request(images)));
        assert_eq!(received(&world).len(), count);
    }
}

#[test]
fn pictures_come_with_a_chats_first_prompt_from_a_pipe_and_with_send_turn() {
    let world = world();
    world.model.respond(|_| Reply::text("Seen."));
    world.write("one", plain(11, ImageFormat::Png));
    world.cavvy(["chat", "--image", "one"]).input("Look.\nAgain.\n").output().exited(0);
    assert_eq!(widths(&world), [11]);
    let piped = world.cavvy(["run", "-c", "--image", "-", "More."]);
    let turn = piped.input(plain(12, ImageFormat::Png)).turn().succeeded();
    assert_eq!(widths(&world), [11, 12]);
    assert_mentions(&world.cavvy(["log"]).output().exited(0).err(), &["> Look.\n  with one\n"]);

    let send = |width| SendTurnRequest {
        session: turn.session().into(),
        prompt: "Last.".into(),
        images: vec![Image { data: plain(width, ImageFormat::Png), name: String::new() }],
        caller: Some(world.caller()),
        idempotency_key: "once".into(),
        ..Default::default()
    };
    let sent = block_on(world.grpc().send_turn(send(13))).unwrap().into_inner();
    let attach = AttachRequest { session: sent.session, turn: sent.turn, ..Default::default() };
    events(world.grpc().attach(attach));
    assert_eq!(widths(&world), [11, 12, 13]);
    block_on(world.grpc().send_turn(send(13))).unwrap();
    let other = block_on(world.grpc().send_turn(send(14))).unwrap_err();
    assert_mentions(other.message(), &["different request"]);
}

on_every_installed_runtime!(a_picture_comes_with_an_interfaces_first_prompt);
fn a_picture_comes_with_an_interfaces_first_prompt(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.model.respond(|_| Reply::text("Seen."));
    let outside = world.write(world.home().join("shot.png"), plain(11, ImageFormat::Png));
    let start = [runtime.name(), "Look.", "--model", runtime.model(), "--image"];
    Tty::of(world.cavvy_on_terminal(start).args([outside])).wait("Seen.");
    assert_eq!(widths(&world), [11]);
}

#[test]
fn a_cancelled_call_is_not_charged_for_a_pictures_bytes() {
    let world = world();
    world.model.script([Reply::of([Item::text("So"), Item::gate("held"), Item::text("on.")])]);
    let picture = world.write("noise", noise(900, 900));
    let mut live = world.cavvy(["run", "Look."]).option("--image", picture).live();
    live.next("text");
    world.cavvy(["cancel"]).output().exited(0);
    let turn = live.finish().ended("cancelled", 1);
    let cost = turn.done()["cost"].as_f64().unwrap();
    assert!(cost > 0.0 && cost < 0.1, "{cost}");
}

#[test]
fn a_large_picture_passes_a_hub() {
    let fleet = small("", "");
    let world = &fleet.world;
    world.model.respond(|_| Reply::text("Seen."));
    let picture = world.write("../noise", noise(970, 970));
    let turn = fleet.run("Look.").args(["--upload", "-i", "../noise"]).turn().succeeded();
    assert_eq!(turn.all("user")[0]["images"], json!(["../noise"]));
    world.write("../small", plain(12, ImageFormat::Jpeg));
    fleet.resume(turn.session(), "More.").args(["-i", "../small"]).turn().succeeded();
    assert_eq!(widths(world), [970, 12]);
    assert!(received(world)[0].0 == std::fs::read(picture).unwrap());
}

#[test]
fn a_large_picture_fits_beside_the_users_large_skills() {
    let world = World::with(Runtime::Builtin, cavvy_tests::fixture::User::Unprivileged);
    world.write("../.agents/skills/a/SKILL.md", "---\ndescription: Draws.\n---\n");
    world.write("../.agents/skills/a/font", vec![0; 1900 << 10]);
    world.write("shot.png", noise(1000, 900));
    world.model.script([Reply::text("Seen.")]);
    let turn = world.run(Runtime::Builtin, "Look.").option("--image", "shot.png").turn();
    assert_mentions(&turn.succeeded().notices("instructions_skipped").concat(), &["a/font"]);
    assert!(world.model.last_request().mentions("Draws.") && received(&world).len() == 1);
}
