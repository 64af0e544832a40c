//! A whole agent, and a caller: `cargo run --example greeter`.

use tapebus::{Agent, Bus, Delivery, Message, json};

#[tokio::main]
async fn main() -> tapebus::Result<()> {
    let bus = Bus::open(".tapebus").await?;
    let greeter = Agent::new("greeter").capability("greet").handle(|task: Delivery| async move {
        let name: String = task.payload()?;
        Ok(json!(format!("Hello, {name}!")))
    });
    tokio::spawn(greeter.run(bus.clone()));

    println!("{}", bus.request(Message::to("greet", json!("tides"))).await?);
    bus.close().await
}
